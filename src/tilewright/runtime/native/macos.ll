; macOS: the constants that POSIX leaves open. It takes no advice on huge pages.

@monotonic_clock = internal constant i32 8          ; CLOCK_UPTIME_RAW
@anonymous_mapping = internal constant i32 u0x1002  ; MAP_PRIVATE | MAP_ANON

define internal void @advise_huge_pages(ptr %start, i64 %bytes) #0 {
  ret void
}
