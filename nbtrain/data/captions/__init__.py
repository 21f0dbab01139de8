"""Work on the text of captions: trigger words, tables, lines and kohya's marks."""
