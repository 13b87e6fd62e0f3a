"""Takes a volume from its store to a result on disk, block by block, and goes on after an interruption."""
