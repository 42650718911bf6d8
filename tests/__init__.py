"""A package, or the `tests` that pgx installs would be imported in its place."""
