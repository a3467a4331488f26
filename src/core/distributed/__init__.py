"""The `TCPStore`, the process group and the launcher. Nothing here knows about kernels."""
