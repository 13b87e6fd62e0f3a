"""Volumes that are read a box at a time: OME-Zarr, HDF5, MRC and TIFF."""
