"""Reading luchador's parameter files. No other package knows their layout."""
