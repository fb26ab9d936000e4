"""The machine: devices, files, threads and the terminal."""
