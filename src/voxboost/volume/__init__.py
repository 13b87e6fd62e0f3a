"""Whole scans: sliding windows in bounded memory, and the files that scans come in."""
