"""The package's version, read by the build and written into saved files."""

VERSION = "0.1.0"
