"""Drawing pictures: class images, previews and samples."""
