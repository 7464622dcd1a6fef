"""What the native modules of all frameworks share: a model as a pure function, and that function as native calls."""
