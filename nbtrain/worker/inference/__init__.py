"""Generate images: class images, previews and samples."""
