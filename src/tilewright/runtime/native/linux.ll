; Linux: the constants that POSIX leaves open, and huge pages.

@monotonic_clock = internal constant i32 1         ; CLOCK_MONOTONIC
@anonymous_mapping = internal constant i32 u0x22   ; MAP_PRIVATE | MAP_ANONYMOUS

declare i32 @madvise(ptr, i64, i32)

define internal void @advise_huge_pages(ptr %start, i64 %bytes) #0 {
  call i32 @madvise(ptr %start, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  ret void
}
