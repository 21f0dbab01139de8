"""List the photos of a folder, a zip or a data set, with the captions, masks and sources that lie beside them."""
