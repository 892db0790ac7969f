"""`Images`: a folder of image files as a native source."""
