"""DICOM: files are grouped into series, and a series' frames are stacked into one volume."""
