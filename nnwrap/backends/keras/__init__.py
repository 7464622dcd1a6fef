"""A model inside Keras 3, which runs it through the package of whichever framework Keras is on."""
