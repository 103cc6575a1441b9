version: v2
lint:
  use: [STANDARD]
  # These two reject methods that return the resource itself, as Google's API guidelines advise.
  except: [RPC_RESPONSE_STANDARD_NAME, RPC_REQUEST_RESPONSE_UNIQUE]
breaking:
  use: [FILE]
