-- All of a set's examples as tables: the inputs in order, and their labels.
return function(set)
  local x, labels = set:batches { size = #set }()
  return x:totable(), labels:totable()
end
