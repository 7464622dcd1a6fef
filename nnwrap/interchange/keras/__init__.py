"""Models from Keras 3's .keras files. The file is read as data, and nothing in it is run."""
