"""The benchmarks, in CoOp's directory layout. Importing a file registers its data sets."""
