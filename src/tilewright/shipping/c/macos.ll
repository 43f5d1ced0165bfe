; What a C export asks macOS.

declare i64 @sysconf(i32)
declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)

define internal i64 @count_cpus() #0 {
  %online = call i64 @sysconf(i32 58)  ; _SC_NPROCESSORS_ONLN
  %cpus = call i64 @llvm.smax.i64(i64 %online, i64 1)
  ret i64 %cpus
}

; Whether the named flag exists and is set.
define internal i1 @has_sysctl(ptr %name) #0 {
  %value = alloca i64
  %size = alloca i64
  store i64 0, ptr %value
  store i64 8, ptr %size
  call i32 @sysctlbyname(ptr %name, ptr %value, ptr %size, ptr null, i64 0)
  %flag = load i64, ptr %value
  %is_set = icmp ne i64 %flag, 0
  ret i1 %is_set
}
