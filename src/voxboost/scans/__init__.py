"""Files in, files out: scans, the cases that they form, and what is written for each."""
