# cmake -DFILES=a.ptx;b.ptx -DPTXAS=ptxas -P check.cmake
set(ptx "")
set(report "")
foreach(file IN LISTS FILES)
  file(READ ${file} text)
  string(APPEND ptx "${text}")
  execute_process(COMMAND ${PTXAS} -arch=sm_90 -v ${file} -o ${file}.cubin ERROR_VARIABLE text
                  COMMAND_ERROR_IS_FATAL ANY)
  string(APPEND report "${text}")
endforeach()
if(report MATCHES "[^\n]*\n[^\n]* [1-9][0-9]* bytes (stack frame|spill)[^\n]*")
  message(SEND_ERROR "a kernel uses local memory:\n${CMAKE_MATCH_0}")
endif()

# Each kernel whose mangled name matches has at least so many 16-byte loads and stores, and few enough registers
# for the occupancy that it is designed around.
function(expect_kernel pattern least_loads least_stores most_registers)
  string(REGEX MATCHALL "\\.entry [A-Za-z0-9_]*${pattern}[A-Za-z0-9_]*" entries "${ptx}")
  if(NOT entries)
    message(SEND_ERROR "no kernel matches ${pattern}")
  endif()
  foreach(entry IN LISTS entries)
    string(FIND "${ptx}" "${entry}(" start)
    string(SUBSTRING "${ptx}" ${start} -1 body)
    string(FIND "${body}" "\n}\n" end)
    string(SUBSTRING "${body}" 0 ${end} body)
    string(REGEX MATCHALL "ld\\.global[.a-z]*\\.(v4\\..32|v2\\..64)" loads "${body}")
    string(REGEX MATCHALL "st\\.global[.a-z]*\\.(v4\\..32|v2\\..64)" stores "${body}")
    list(LENGTH loads loads)
    list(LENGTH stores stores)
    string(REPLACE ".entry " "" name ${entry})
    string(REGEX MATCH "for ${name}\n[^\n]*\n[^\n]*Used ([0-9]+) registers" found "${report}")
    set(summary "${pattern}: ${loads} loads and ${stores} stores of 16 bytes, ${CMAKE_MATCH_1} registers")
    if(NOT found OR loads LESS least_loads OR stores LESS least_stores OR CMAKE_MATCH_1 GREATER most_registers)
      message(SEND_ERROR "${summary}; needs ${least_loads}, ${least_stores} and at most ${most_registers}")
    else()
      message(STATUS "${summary}")
    endif()
  endforeach()
endfunction()

# Lb1E marks the instance for whole bf16 packs.
expect_kernel("activate_kernel[A-Za-z0-9_]*Lb1E" 4 2 40)
expect_kernel("activate_backward_kernel[A-Za-z0-9_]*Lb1E" 4 2 64)
expect_kernel(norm_kernelILb1ELb0E 16 8 64)
expect_kernel(norm_kernelILb1ELb1E 16 4 64)  # in fp8, whose codes move in 8 bytes
expect_kernel(norm_backward_kernelILb1E 5 1 80)
expect_kernel(cross_entropy_kernelILb1ELb0E 8 4 64)
expect_kernel(cross_entropy_kernelILb1ELb1E 8 4 64)  # with a soft cap
expect_kernel(sum_columns_kernelILb1E 4 1 64)
expect_kernel(update_kernel[A-Za-z0-9_]*FloatMoment 8 8 128)
# Codes move in 8 bytes.
expect_kernel(update_kernel[A-Za-z0-9_]*CodedMoment 6 7 128)
