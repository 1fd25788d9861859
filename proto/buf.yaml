version: v2
lint:
  use:
    - STANDARD
    - COMMENT_RPC
