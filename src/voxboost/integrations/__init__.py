"""Other people's model files and tools."""
