"""All that one architecture knows, in a module or a folder each."""
