# A script: copies the configs in FROM to TO/cfg, in a form that needs no checkout. The files that
# the quick start trains on become one, TO/quickstart.txt. Other data is for the user to name.

cmake_minimum_required(VERSION 3.20)

set(data_line "\ntrain = ([^\n]*)")
file(READ ${FROM}/quickstart.cfg quickstart)
string(REGEX MATCH "${data_line}" own_text "${quickstart}")
string(REPLACE ", " ";" patterns "${CMAKE_MATCH_1}")

file(REMOVE_RECURSE ${TO})
file(GLOB names RELATIVE ${FROM} ${FROM}/*.cfg)
foreach(name ${names})
    file(READ ${FROM}/${name} config)
    string(REPLACE "${own_text}" "\n@own_text@" config "${config}")
    string(REGEX REPLACE "${data_line}" "\n# train = \\1" config "${config}")
    string(REPLACE "@own_text@" "train = ../quickstart.txt" config "${config}")
    file(WRITE ${TO}/cfg/${name} "${config}")
endforeach()

foreach(pattern ${patterns})
    file(GLOB matches ${FROM}/${pattern})
    list(APPEND files ${matches})
endforeach()
execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${files} OUTPUT_FILE ${TO}/quickstart.txt
    COMMAND_ERROR_IS_FATAL ANY)
