"""The sliding window: from a volume in memory to its labels."""
