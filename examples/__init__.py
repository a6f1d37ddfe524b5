"""Example projects. They install with the package, for `afterrun demo`."""
