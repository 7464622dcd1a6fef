"""What every other package stands on: dtypes, settings, typed fields and the registry of components."""
