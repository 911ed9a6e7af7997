-- For wrk: each request has a random API key of 40 bytes, from as many as the argument says.
local requests = {}

function init(args)
  for key = 1, tonumber(args[1]) do
    requests[key] = wrk.format(nil, nil, { ['x-api-key'] = ('sk-%037d'):format(key) })
  end
end

function request()
  return requests[math.random(#requests)]
end
