# Lets `images` also reach the variable that names the image of routers and sidecars.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
