"""The model as a value. This package knows no layer; docs/architecture.md is its map."""
