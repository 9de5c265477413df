"""This file makes a regular package, so that an installed `examples` cannot shadow it."""
