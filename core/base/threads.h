// How many threads this process should keep busy.
#pragma once

// The cores that the affinity mask and the cgroup's quota allow, or OMP_NUM_THREADS if it is set.
int dnn_thread_count(void);
