-- One operation on the shelves, whose rules are in shelves.py. Every key expires.
local prefix = KEYS[1] .. ':shelves-v1:'
local budget, kept_ms, bookkeeping = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local answer_key, operation = prefix .. 'answer:' .. ARGV[4], ARGV[5]
local FIRST, EXPIRIES_PER_WRITE, ANSWER_SECONDS = 6, 1000, 30
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1e6 + clock[2]
local ops = {}

-- An entry is a hash. It is listed by its last use, both on its shelf and among all entries, under
-- a label that has its size, since that is still needed when the entry has expired.

local everything, sizes_key = prefix .. 'all', prefix .. 'sizes'
local function entry_key(name) return prefix .. 'entry:' .. name end
local function shelf_key(shelf) return prefix .. 'shelf:' .. shelf end
local function shelf_of(name) return string.match(name, '^[^/]*') end
local function label_of(name, length) return name .. ' ' .. length + bookkeeping end

local used_shelves, used_at = {}, string.format('%.0f', now)

local function use(name, label)
  used_shelves[shelf_of(name)] = true
  call('PEXPIRE', entry_key(name), ARGV[2])
  call('ZADD', everything, used_at, label)
  return call('ZADD', shelf_key(shelf_of(name)), used_at, label) == 1
end

local function resize(shelf, change)
  local size = call('HINCRBY', sizes_key, shelf, change)
  if size <= 0 then call('HDEL', sizes_key, shelf) end
end

local function drop(label)
  local name, size = string.match(label, '^(.*) (%d+)$')
  call('UNLINK', entry_key(name))
  call('ZREM', everything, label)
  call('ZREM', shelf_key(shelf_of(name)), label)
  resize(shelf_of(name), -size)
  return tonumber(size)
end

local function make_room()
  local fields, excess, sizes, over = call('HGETALL', sizes_key), -budget, {}, {}
  local share = budget / (#fields / 2)
  for i = 1, #fields, 2 do
    sizes[fields[i]] = tonumber(fields[i + 1])
    excess = excess + sizes[fields[i]]
    if sizes[fields[i]] > share then over[#over + 1] = fields[i] end
  end
  table.sort(over, function(a, b) return sizes[a] > sizes[b] end)
  for _, shelf in ipairs(over) do
    while excess > 0 and sizes[shelf] > share do
      local oldest, freed = call('ZRANGE', shelf_key(shelf), 0, 0)[1], sizes[shelf]
      -- A shelf's list may be gone before its entries have been struck off.
      if oldest then freed = drop(oldest) else resize(shelf, -freed) end
      excess, sizes[shelf] = excess - freed, sizes[shelf] - freed
    end
  end
end

function ops.write()
  local cutoff = string.format('%.0f', now - kept_ms * 1000)
  local expired = call('ZRANGEBYSCORE', everything, 0, cutoff, 'LIMIT', 0, EXPIRIES_PER_WRITE)
  for _, label in ipairs(expired) do drop(label) end
  for i = FIRST, #ARGV, 3 do
    local name, data = ARGV[i], ARGV[i + 1]
    call('HSET', entry_key(name), 'data', data, 'parent', ARGV[i + 2])
    if use(name, label_of(name, #data)) then resize(shelf_of(name), #data + bookkeeping) end
  end
  make_room()
  for i = FIRST, #ARGV, 3 do
    if call('EXISTS', entry_key(ARGV[i])) == 0 then return 0 end
  end
  return 1
end

function ops.read()
  local room, found, seen = tonumber(ARGV[FIRST]), {}, { [''] = true }
  for i = FIRST + 1, #ARGV do
    local name = ARGV[i]
    while not seen[name] do
      local data, parent = unpack(call('HMGET', entry_key(name), 'data', 'parent'))
      if not data then break end
      room = room - #data - bookkeeping
      if room < 0 then return false end
      use(name, label_of(name, #data))
      found[#found + 1], seen[name] = { name, data }, true
      name = parent
    end
  end
  return found
end

function ops.delete()
  local existed = 0
  for i = FIRST, #ARGV do
    if call('EXISTS', entry_key(ARGV[i])) == 1 then
      drop(label_of(ARGV[i], call('HSTRLEN', entry_key(ARGV[i]), 'data')))
      existed = 1
    end
  end
  return existed
end

-- The client repeats a call whose answer it has lost, and then gets the answer of the first time.
local earlier = call('GET', answer_key)
if earlier then return tonumber(earlier) end
local result = ops[operation]()
if operation == 'write' or result == 1 then call('SET', answer_key, result, 'EX', ANSWER_SECONDS) end
for shelf in pairs(used_shelves) do
  for _, key in ipairs({ shelf_key(shelf), everything, sizes_key }) do
    call('PEXPIRE', key, ARGV[2])
  end
end
return result
