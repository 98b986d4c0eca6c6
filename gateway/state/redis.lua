-- Runs a list of operations for one gateway replica, in one round trip. Every key expires.
-- KEYS[1] is the prefix of all keys. Its hash tag keeps them on one node of a cluster.
local prefix, replica = KEYS[1] .. ':', ARGV[1]
local DAY, MONTH, REPLICA_SECONDS, HASH_LENGTH = 86400, 30 * 86400, 10, 32
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local ops = {}

local function block_at(blocks, n)
  return string.sub(blocks, (n - 1) * HASH_LENGTH + 1, n * HASH_LENGTH)
end

-- The index: for each owner a set of its places, and for each place a set of block hashes.

local function places_key(owner) return prefix .. 'places:' .. owner end
local function blocks_key(owner, place) return prefix .. 'blocks:' .. owner .. '|' .. place end

function ops.change(owner, place, change, blocks)
  local key, hashes = blocks_key(owner, place), {}
  if change == 'hold' then call('UNLINK', key) end
  for n = 1, #blocks / HASH_LENGTH do hashes[n] = block_at(blocks, n) end
  if #hashes > 0 then call(change == 'drop' and 'SREM' or 'SADD', key, unpack(hashes)) end
  call(call('EXPIRE', key, DAY) == 1 and 'SADD' or 'SREM', places_key(owner), place)
  return call('EXPIRE', places_key(owner), DAY)
end

function ops.renew(owner)
  for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
    call('EXPIRE', blocks_key(owner, place), DAY)
  end
  return call('EXPIRE', places_key(owner), DAY)
end

function ops.forget(owner)
  for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
    call('UNLINK', blocks_key(owner, place))
  end
  return call('DEL', places_key(owner))
end

function ops.match(blocks, owners)
  local found, count, guess = {}, #blocks / HASH_LENGTH, 0
  for _, owner in ipairs(owners) do
    for _, place in ipairs(call('SMEMBERS', places_key(owner))) do
      local key, low, high = blocks_key(owner, place), 0, count
      local function probe(n)
        if n <= low or n > high then return end
        if call('SISMEMBER', key, block_at(blocks, n)) == 1 then low = n else high = n - 1 end
      end
      -- Most holders match as far as the one before them: to the end of the system prompt.
      probe(guess)
      probe(low + 1)
      while low < high do probe(math.ceil((low + high) / 2)) end
      if low > 0 then
        found[#found + 1], guess = { owner, place, low }, low
      end
    end
  end
  return found
end

-- Records: short texts by name. A lease's note is the record of the same name.

local function record_key(name) return prefix .. 'record:' .. name end

function ops.read(name) return call('GET', record_key(name)) or '' end

function ops.write(name, value)
  if value == '' then return call('DEL', record_key(name)) end
  call('SET', record_key(name), value, 'EX', MONTH)
  return 1
end

function ops.refill(name, value)
  return ops.read(name) == '' and ops.write(name, value)
end

function ops.enrol(name, words)
  local listed = ops.read(name)
  for _, word in ipairs(words) do
    if not string.find(' ' .. listed .. ' ', ' ' .. word .. ' ', 1, true) then
      listed = listed .. ' ' .. word
    end
  end
  ops.write(name, listed)
  return listed
end

-- Leases: a hash of each replica's count. A count lapses when its replica stops reporting.

local function replica_key(name) return prefix .. 'replica:' .. name end
local function lease_key(name) return prefix .. 'lease:' .. name end

local function held_by_others(name)
  local total, fields = 0, call('HGETALL', lease_key(name))
  for i = 1, #fields, 2 do
    if call('EXISTS', replica_key(fields[i])) == 0 then
      call('HDEL', lease_key(name), fields[i])
    elseif fields[i] ~= replica then
      total = total + cjson.decode(fields[i + 1]).count
    end
  end
  return total
end

local function own_entry(name)
  return cjson.decode(call('HGET', lease_key(name), replica) or '{"serial": 0, "count": 0}')
end

-- A replica's operations may overtake each other, so only the latest serial number counts.
function ops.hold(name, serial, count, note)
  if own_entry(name).serial > serial then return 0 end
  call('HSET', lease_key(name), replica, cjson.encode({ serial = serial, count = count }))
  if note then ops.write(name, note) end
  return call('EXPIRE', lease_key(name), DAY)
end

function ops.lease(name, serial, count, capacity)
  if held_by_others(name) + count > capacity then return false end
  local is_still_ours = own_entry(name).count > 0
  local note = ops.read(name)
  ops.hold(name, serial, count, '')
  return { is_still_ours, note }
end

function ops.report(loads)
  call('SET', replica_key(replica), loads, 'EX', REPLICA_SECONDS)
  call('SADD', prefix .. 'replicas', replica)
  return call('EXPIRE', prefix .. 'replicas', DAY)
end

local was_known = true

function ops.is_known()
  was_known = call('EXISTS', replica_key(replica)) == 1
  return was_known
end

function ops.elsewhere(leases)
  local leased, loads = {}, {}
  for _, name in ipairs(leases) do
    if held_by_others(name) > 0 then leased[#leased + 1] = name end
  end
  for _, name in ipairs(call('SMEMBERS', prefix .. 'replicas')) do
    local report = call('GET', replica_key(name))
    if not report then
      call('SREM', prefix .. 'replicas', name)
    elseif name ~= replica then
      loads[#loads + 1] = report
    end
  end
  return { leased, loads }
end

-- The roster: when each replica last announced itself. One that stops cleanly is struck off.

local roster = prefix .. 'roster'

function ops.announce()
  if not was_known then return {} end -- it has yet to refill what Redis has lost
  local silences, fields = {}, call('HGETALL', roster)
  for i = 1, #fields, 2 do
    if now - fields[i + 1] > MONTH then
      call('HDEL', roster, fields[i])
    elseif fields[i] ~= replica then
      silences[#silences + 1] = { fields[i], now - fields[i + 1] }
    end
  end
  call('HSET', roster, replica, string.format('%.3f', now))
  call('EXPIRE', roster, MONTH)
  return silences
end

-- A Redis that has lost its data must learn of the replicas that have yet to find it again.
function ops.recall(silences)
  if call('HEXISTS', roster, replica) == 1 then return 0 end
  for name, seconds in pairs(silences) do
    call('HSETNX', roster, name, string.format('%.3f', now - seconds))
  end
  return call('EXPIRE', roster, MONTH)
end

function ops.leave()
  call('HDEL', roster, replica)
  return call('DEL', replica_key(replica))
end

-- Allowances: the time at which a key's debt will have been forgiven.

function ops.spend(name, tokens, per_minute)
  local key = prefix .. 'debt:' .. name
  local cleared = math.max(now, tonumber(call('GET', key) or 0)) + tokens * 60 / per_minute
  if tokens ~= 0 then
    call('SET', key, string.format('%.6f', cleared), 'EX', math.max(1, math.ceil(cleared - now)))
  end
  return math.max(0, cleared - now) * per_minute / 60
end

local results = {}
for i, op in ipairs(cjson.decode(ARGV[2])) do
  results[i] = ops[op[1]](unpack(op, 2))
end
return cjson.encode(results)
