"""What runs as root of the user namespace that owns the images' files. The processes are:

worker
└─ launch      makes that namespace, for the engine and for buildah
   └─ process 1    when it ends, the kernel kills every sandbox
      ├─ watcher      holds sandboxes to their limits
      ├─ catatonit    a sandbox's own process 1, which bubblewrap has started
      └─ engine       forks for each request
         └─ command      in a sandbox, and in a user namespace that has no power over its mounts or network
"""

import errno

USERS = 65536
"""The most that an image has."""
HOSTS_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
"""The host has run out of something. Any other error may come of what has been done in a sandbox."""

# The watcher's files.
WATCHED = "watched.json"
PASSED = "passed"
USAGE = "usage.json"
