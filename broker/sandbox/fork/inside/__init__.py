"""What the image's own Python runs, which may be as old as 3.9 and has none of our packages.

So these modules use the standard library alone, and import each other by relative names. The processes are:

    worker
    └─ launch      makes the namespaces that all of an image's episodes start from
       └─ process 1    of those namespaces: when it ends, the kernel kills everything below it
          └─ forker    the template: imports the libraries, then forks for each request
             └─ server     process 1 of an episode's own namespaces, as in a container
"""
