"""Models that look at the photos before training: for captions, tags and masks."""
