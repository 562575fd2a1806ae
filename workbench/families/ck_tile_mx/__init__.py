"""CK-Tile's microscaling GEMM, built and run by the driver in a checkout of Composable Kernel."""
