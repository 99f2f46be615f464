# Five types of white blood cell from four laboratories, leaving each out in turn. Sort them into
# white-blood-cells/<laboratory>/<class>/, from Acevedo et al., Data in Brief, 2020 (barcelona), the BCCD data set
# (bccd), and Zheng et al., Micron, 2018 (tecom and cellavision_blog).
extends: office31.yaml
data: blood_cells
test_domain: tecom

reproduce:
  title: Blood cells, leaving one laboratory out
  vary:
    test_domain: [barcelona, bccd, cellavision_blog, tecom]
