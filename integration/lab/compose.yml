# What the lab adds to docker-compose.yml: a model file that one node has, and a port on each node.
services:
  large:
    volumes: ["${LAB_MODEL}:/model.gguf:ro"]
  medium:
    ports: ["127.0.0.1::7400"]
  small:
    ports: ["127.0.0.1::7400"]
