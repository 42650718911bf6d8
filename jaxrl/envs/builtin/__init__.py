"""The worlds that come with jaxrl."""
