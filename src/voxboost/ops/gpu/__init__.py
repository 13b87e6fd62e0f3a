"""The operators' counterparts on CUDA and MPS. They are imported when a tensor there first needs one."""
