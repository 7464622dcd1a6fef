"""What the cells of a table mean: numbers, dates, words and text, as people spell them."""
