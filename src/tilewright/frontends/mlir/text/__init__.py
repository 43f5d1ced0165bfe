"""From text to the records of `syntax`. Only this package imports xDSL."""
