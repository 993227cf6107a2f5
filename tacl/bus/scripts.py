"""Lua that several scripts share. A script does not roll back, so each checks first and writes last."""

# KEYS[1] is the log, and `ns` is how all the namespace's keys begin.
PREAMBLE = """local log = KEYS[1]
local ns = string.sub(log, 1, -4)
"""

# If the log has been deleted, delete the keys that describe it and the leader's lease, and note the loss.
FORGET_LOST_LOG = """
if redis.call('EXISTS', log) == 0 then
  if redis.call('DEL', ns .. 'open', ns .. 'decisions')
    + redis.call('HDEL', ns .. 'marks', 'position', 'snapshot', 'snapshot_position') > 0 then
    redis.call('DEL', ns .. 'leader')
    redis.call('HSET', ns .. 'marks', 'lost', 1)
  end
end
"""

# Adds the messages from ARGV[first] on to the log, stamped with Redis's time as `at_s`.
APPEND = """
local now = redis.call('TIME')
local at_s = now[1] .. '.' .. string.rep('0', 6 - #tostring(now[2])) .. now[2]
for i = first, #ARGV do redis.call('XADD', log, '*', 't', at_s, 'm', ARGV[i]) end
"""

# Redis knows a request from its append, which puts it in `open`, until its outcome expires.
IS_KNOWN = """
local function is_known(request)
  return redis.call('EXISTS', ns .. 'outcome:' .. request) == 1
    or (redis.call('SISMEMBER', ns .. 'open', request) == 1 and redis.call('EXISTS', log) == 1)
end
"""

# The writes after this are repeated every few seconds, so they reach replicas and never the disk.
FLEETING = "\nif redis.set_repl then redis.set_repl(redis.REPL_REPLICA) end\n"
