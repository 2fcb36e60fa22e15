"""Small models of real architectures, which the tests build."""
