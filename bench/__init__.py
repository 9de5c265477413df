"""This file makes a regular package, so that an installed `bench` cannot shadow it."""
