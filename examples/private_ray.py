"""A small Ray for Gym, which will not start without one. It writes its address to a file, and ends with its input.

The one that Gym would start takes the dashboard's fixed port and a third of the memory, and leaves files in /tmp.
"""

import os
import sys
from pathlib import Path


def main(address_file: Path) -> None:
    # Without a cluster's config in its home, Ray asks each cloud's metadata service, even with its statistics off.
    os.environ["HOME"] = str(address_file.parent)
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    import ray

    # NeMo RL's Gym actor needs one CPU to be placed.
    context = ray.init("local", num_cpus=1, num_gpus=0, object_store_memory=80 << 20, include_dashboard=False)
    try:
        address_file.write_text(context.address_info["gcs_address"])
        sys.stdin.read()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
