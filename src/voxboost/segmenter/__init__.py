"""`Segmenter`: a model that is loaded once and segments many scans. `voxboost segment` calls it."""
