"""`torch.compile`. A file that patches one module of Inductor is named after that module."""
