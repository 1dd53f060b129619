"""`--sandbox container`: buildah builds an image, and each episode is a bubblewrap sandbox over its layers.

image = await build_image(folder, options)
async with open_engine(options, scratch) as engine, await engine.start(image) as sandbox:
    await sandbox.write("/tmp/task.py", code)
    status, output = await sandbox.run(["python", "/tmp/task.py"])
"""
