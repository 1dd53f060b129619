"""What both sandboxes' helper processes ask of the kernel.

An image's own Python runs these modules, and may be as old as 3.9. So they use the standard library alone, and import
each other by relative names.
"""
