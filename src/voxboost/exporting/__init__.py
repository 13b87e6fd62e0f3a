"""`export`: a network as a static C library that needs no Python."""
